"""``pref-gen label``."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import annotators
import data_cards
from annotators.settings import LabelSettings
from data_cards.base.commands import with_settings
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from datagen.cli.annotate import print_label_set
from datagen.cli.options import Folder


@with_settings(LabelSettings)
def label(
    folder: Folder,
    *,
    name: Annotated[str | None, typer.Option(help="Your label set. The same name goes on where it stopped.")] = None,
    browse: Annotated[bool, typer.Option("--browse", help="Show pairs with their labels, and ask nothing.")] = False,
    settings: LabelSettings,
) -> None:
    """Label pairs in a browser, or look through them."""
    if name is None and not browse:
        raise PrefkitError("Add --name to label, as in --name alice, or --browse to look through the pairs.")
    dataset = data_cards.open_dataset(folder if browse else Path(folder))
    from datagen.simulators import redrawing_for_people

    render = redrawing_for_people(dataset)
    if name is not None and not browse:
        page = annotators.labelling_page(folder, name, settings, render=render)
    else:
        if name is not None and "labels" in settings.model_fields_set:
            raise PrefkitError("With --browse, --name and --labels both choose the label set. Leave one out.")
        shown = settings if name is None else settings.model_copy(update={"labels": name})
        page = annotators.browsing_page(dataset, shown, render=render)
    _stop_cleanly_on_signals()
    with suppress(KeyboardInterrupt), page as address:
        print(address, flush=True)
        notice("Open that address in a browser. Stop with Ctrl-C." + ("" if browse else " Each answer is saved."))
        while True:
            time.sleep(3600)
    if name is not None and not browse:
        print_label_set(data_cards.open_dataset(dataset.root), name, json=False)


def _stop_cleanly_on_signals() -> None:
    """Let ``kill`` and a closed terminal, unless under ``nohup``, write the label set as Ctrl-C does."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
