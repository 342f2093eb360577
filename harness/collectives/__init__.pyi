from .base import CollectiveError as CollectiveError
from .base import Collectives as Collectives
from .base import Pending as Pending
from .single import SingleProcess as SingleProcess
