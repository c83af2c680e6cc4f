"""Hands a script to the warm server. Every Python that a `warm` test starts runs this."""

import os
import sys

if "WARM_LISTENER" in os.environ:
    import warm_server

    warm_server.serve(int(os.environ["WARM_LISTENER"]))
elif "WARM_SERVER" in os.environ and "warm_server" not in sys.modules:
    import warm_client

    warm_client.hand_over(os.environ["WARM_SERVER"])
