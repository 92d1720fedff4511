import numpy as np
import ddpffi

weight, gradient = np.zeros(3), np.zeros(3)
with ddpffi.ProcessGroup.from_env() as group:
    with ddpffi.ArrayDataParallel({"w": weight}, {"w": gradient}, process_group=group) as ddp:
        for _ in range(10):
            gradient[:] = 2 * (weight - group.rank)
            ddp.mark_ready("w")
            ddp.sync()
            weight -= 0.1 * gradient
