import sys

from cleanrl_utils.errors import short_errors
from cleanrl_utils.hub import main

with short_errors():
    main(sys.argv[1:])
