from . import core as core
from . import errors as errors
from . import pytorch as pytorch
from . import transformers as transformers
from .cluster import ClusterInfo as ClusterInfo
from .cluster import TrialInfo as TrialInfo
from .cluster import get_cluster_info as get_cluster_info
from .imports import import_from_path as import_from_path

InvalidHP: type[Exception]
LOG_FORMAT: str
__version__: str
