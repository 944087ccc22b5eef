"""Arguments and flags that several subcommands take."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in --out.")]
