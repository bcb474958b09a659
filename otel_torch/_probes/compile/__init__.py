"""Compile spans, with their phases and graph breaks."""
