"""One module a figure or a table. Run one from the project's folder: python -m experiments.NAME --help"""
