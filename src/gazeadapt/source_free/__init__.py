"""Adaptation from unlabelled target samples alone."""

from gazeadapt.source_free.adapter import SourceFreeAdapter
from gazeadapt.source_free.auto import Auto
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult, Method
from gazeadapt.source_free.report import Report
from gazeadapt.source_free.shrinkage import Shrinkage
from gazeadapt.source_free.stream import Stream
from gazeadapt.source_free.unrega import UnReGA

__all__ = [
    "AdaptationInput",
    "AdaptationResult",
    "Auto",
    "Method",
    "Report",
    "Shrinkage",
    "SourceFreeAdapter",
    "Stream",
    "UnReGA",
]
