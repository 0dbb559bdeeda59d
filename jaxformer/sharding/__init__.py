"""How parameters (`specs`) and the arrays of a running program (`layouts`) lie on a mesh."""
