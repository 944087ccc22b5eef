from .errors import PrefkitError as PrefkitError
from .reader import Dataset as Dataset
from .reader import open_dataset as open_dataset
from .records import Episode as Episode
from .records import Pair as Pair
from .summary import summarize as summarize
from .validation import validate as validate
