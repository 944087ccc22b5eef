from .annotation import annotate as annotate
from .files.importing import import_labels as import_labels
from .page.server import browsing_page as browsing_page
from .page.server import labelling_page as labelling_page
from .segments import Segment as Segment
from .settings import AnnotateSettings as AnnotateSettings
from .settings import LabelSettings as LabelSettings
from .teachers.judgment import Judgment as Judgment
