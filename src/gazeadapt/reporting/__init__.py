"""The error on labelled data, and the HTML report."""

from gazeadapt.reporting.evaluation import evaluate
from gazeadapt.reporting.html_report import write_report
from gazeadapt.reporting.scores import Comparison, Evaluation, Score

__all__ = ["Comparison", "Evaluation", "Score", "evaluate", "write_report"]
