"""Finished datasets: ours in every format, and those that Caffe and Turi Create wrote."""
