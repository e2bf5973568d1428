"""The stored form of datasets and runs. No schema imports a runtime class."""
