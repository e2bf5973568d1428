"""Sources convert raw files into a prepared dataset.

The command line imports this module at start-up, so it must import nothing heavy. Recognising a directory imports every
source, so each imports polars only when it reads.
"""

OPTIONS_HELP = (
    "--events FILE and --doses FILE add a table of events to any data, and can be repeated. "
    "A source adds options of its own. For your own tables: --stays FILE. "
    "For MIMIC-IV: --cxr DIR (MIMIC-CXR-JPG), "
    "--cxr-reports PATH (its reports, zipped or not) and --ecg DIR (MIMIC-IV-ECG)."
)
