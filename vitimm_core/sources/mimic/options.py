"""The options of the MIMIC-IV source."""

from pathlib import Path

from pydantic import BaseModel, Field


class Options(BaseModel):
    cxr: Path | None = Field(default=None, description="The directory of MIMIC-CXR-JPG.")
    cxr_reports: Path | None = Field(default=None, description="MIMIC-CXR's reports: a zip file, directory or CSV.")
    ecg: Path | None = Field(default=None, description="The directory of MIMIC-IV-ECG.")
