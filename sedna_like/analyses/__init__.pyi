from .base import Analysis as Analysis
from .cox import Cox as Cox
from .describe import Describe as Describe
from .kaplan_meier import KaplanMeier as KaplanMeier
from .regression import Regression as Regression
from .trees import BoostedTrees as BoostedTrees
