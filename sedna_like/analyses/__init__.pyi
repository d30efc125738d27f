from .base import Analysis as Analysis
