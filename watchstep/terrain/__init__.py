"""Terrain. One description of a tile gives both its collision shapes and its height grid."""
