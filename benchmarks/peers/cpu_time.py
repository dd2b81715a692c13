"""cpu_time.py ROOT LIST OUT: the main job's CPU seconds, in its main process and in its workers.

It uses only the public interface, so it runs on any checkout. Imports are left out.
"""

import os
import sys
import time

from convert import Job, convert_imageset

if __name__ == "__main__":
    root, list_file, out = sys.argv[1:]
    started = time.process_time()
    convert_imageset(Job(root, list_file, out, resize=256, shuffle=True, device="cpu"))
    print(time.process_time() - started, os.times().children_user + os.times().children_system)
