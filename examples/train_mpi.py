"""Trains the network of train_cnn.py on several processes or machines: mpiexec -n 2 python examples/train_mpi.py"""

import dpnp
from mpi4py import MPI
from train_cnn import BATCH, EPOCHS, accuracy, digits, layer, loss, weights

import dpprims as dp

comm = MPI.COMM_WORLD
x, test_x, labels, test_labels = map(dpnp.asarray, digits())
params = {"layers": [layer(1, 16), layer(16, 32)], "head": weights(10, 32, 2, 2)}
step = dp.train_step(loss, params, dp.AdamW(0.01, weight_decay=0.01), comm=comm)
for _ in range(EPOCHS):
    for start in range(0, len(x), BATCH):
        mine = slice(start + comm.rank, start + BATCH, comm.size)
        step(x[mine].copy(), labels[mine].copy())
if comm.rank == 0:
    print(f"test accuracy {float(accuracy(params, test_x, test_labels)):.1%} on {comm.size} ranks")
