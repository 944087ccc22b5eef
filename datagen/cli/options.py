"""Arguments and flags that several subcommands take."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. [default: one for each core]")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in --out.")]
