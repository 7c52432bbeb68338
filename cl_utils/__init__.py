"""What common.py needs that is in neither paper. A reader of the papers can skip this package.

Each file imports only those above it:

    errors        the exceptions that stop a command or a run
    files         atomic writes, and checksums
    progress      the clock, and a progress bar for a terminal or a log file
    downloads     fetching a file from its mirrors
    archives      finding and reading a zip, a tar or a directory
    npz           reading an .npz file
    datasets      the official files of each data set → arrays
    global_state  PyTorch's global settings, and the global generators
    layers        which layers and networks are plain matrix products
    modules       the modes and copies of any network
    batches       the batches of a network, and the checks on its inputs and logits
    gradients     the gradient as one vector, and the checks that θ still updates the network

The last four make a user's network train as it would in a plain loop, or stop with the cause.
"""

import time

IMPORT_TIME = time.time()  # a source file that changes later may differ from the code that is running
