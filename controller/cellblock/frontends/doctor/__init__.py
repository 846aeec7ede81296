"""`cellblock doctor`: checks the installation, and each guarantee from inside the live sandbox."""

from cellblock.frontends.doctor.examination import examine
from cellblock.frontends.doctor.report import Check, Report

__all__ = ["Check", "Report", "examine"]
