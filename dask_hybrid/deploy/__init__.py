"""Clusters of two pools, on one machine or on a batch system."""

from dask_hybrid.deploy.cluster import HybridCluster

__all__ = ["HybridCluster"]
