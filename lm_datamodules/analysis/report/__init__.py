"""`report`: what runs learned and forgot. It reads only their histories, and never imports torch.

page    writes the HTML page and the figure
runs    finds the histories, and groups the seeds of each label
sets    tells apart validation sets that share a name
tables  the page's tables
figure  the figure, with parts drawn by `mix`, `timeline` and `verdict`
"""

from lm_datamodules.analysis.report.page import report

__all__ = ["report"]
