"""MuJoCo Playground on MJX and Warp."""
