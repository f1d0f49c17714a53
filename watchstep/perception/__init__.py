"""What the actor sees: the foothold prediction model, its labels, and the patches read around its predictions."""
