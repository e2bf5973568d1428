"""Pretraining the panel transformer on the timelines of one or more data sets."""
