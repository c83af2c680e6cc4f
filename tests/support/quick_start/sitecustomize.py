"""Every Python that a test starts runs this. Most of a test's time goes to importing torch."""

import atexit
import gc
import os

gc.set_threshold(100_000)  # collections take a quarter of that import
atexit.register(gc.freeze)

if "WARM_SERVE" in os.environ:
    import warm_server

    warm_server.serve(os.environ["WARM_SERVE"])
elif "WARM_SERVERS" in os.environ:
    import warm_client

    warm_client.hand_over(os.environ["WARM_SERVERS"])
