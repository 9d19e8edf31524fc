"""Every estimator beside its peers: python -m experiments.benchmarks --help"""
