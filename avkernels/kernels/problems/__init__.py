"""Hashable descriptions of calls. They hold no tensor data and import no kernel compiler."""
