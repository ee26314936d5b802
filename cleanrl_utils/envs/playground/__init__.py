"""MuJoCo Playground on MJX and Warp."""

from cleanrl_utils.errors import UserError


class NeedsMjx(UserError):
    """The task does something that only MJX can follow."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; use --env-backend jax")
        self.what = what
