from .annotation import annotate as annotate
from .label_files import import_labels as import_labels
from .segments import Segment as Segment
from .settings import AnnotateSettings as AnnotateSettings
from .teachers import Judgment as Judgment
