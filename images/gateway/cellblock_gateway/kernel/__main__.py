"""A kernel in a new interpreter, for a session that the preloaded libraries do not suit."""

import os
import sys

from cellblock_gateway.kernel.process import KernelProcess

marker, link = sys.argv[1], int(sys.argv[2])
os.set_inheritable(link, False)
process = KernelProcess()
process.resume(marker, link)
process.run()
