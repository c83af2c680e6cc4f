"""Reads the job's modules, frames, graphs and source without changing them."""
