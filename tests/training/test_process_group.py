"""What featmix asks of torch.distributed for GPUs. NCCL itself is a mock."""

from unittest.mock import patch

import torch
from torch import distributed

from featmix.training import distributed as process_group
from featmix.training.distributed import ProcessGroup


def test_an_nccl_group_is_made_once_and_bound_to_the_ranks_own_gpu():
    ranks = ProcessGroup.__new__(ProcessGroup)  # meets no other rank
    with patch.object(distributed, "new_group", autospec=True) as new_group:
        for index in (4, 4, 2):
            ranks.for_tensors_on(torch.device("cuda", index))
    process_group._nccl_group.cache_clear()
    assert [call.kwargs["device_id"].index for call in new_group.call_args_list] == [4, 2]
