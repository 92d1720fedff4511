"""Everything that training changes, and checkpoints of it."""

import hashlib
import io
from pathlib import Path

import torch
from files import FileError, replacing
from network import make_network


class TrainingState:
    """The network, its optimizer and its schedule, after `epoch` whole epochs."""

    def __init__(self, device: torch.device, lr: float, gamma: float) -> None:
        self.device = device
        self.network = make_network().to(device)
        self.optimizer = torch.optim.Adadelta(self.network.parameters(), lr=lr)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=1, gamma=gamma)
        self.epoch = 0

    def save(self, path: Path) -> None:
        """Write a checkpoint. If that fails or is cut short, the previous one remains."""
        checkpoint = {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict(),
            "epoch": self.epoch,
        }
        # Through memory, since torch.save would hide a full disk behind an error of its own.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with replacing(path) as file:
            file.write(content.getbuffer())

    def load(self, path: Path) -> None:
        """Continue from a checkpoint."""
        if not path.is_file():
            raise FileError(f"there is no checkpoint at {path}")
        try:
            checkpoint = torch.load(path, map_location=self.device, weights_only=True)
            self.network.load_state_dict(checkpoint["network"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])
            self.schedule.load_state_dict(checkpoint["schedule"])
            self.epoch = int(checkpoint["epoch"])
        except Exception as error:  # A damaged file can raise nearly anything.
            reason = repr(error)[:200]
            raise FileError(
                f"{path} is damaged, or is not a checkpoint of this example: {reason}"
            ) from error

    def digest(self) -> bytes:
        """Return the SHA-256 of the weights."""
        weights = torch.nn.utils.parameters_to_vector(self.network.parameters())
        return hashlib.sha256(weights.detach().cpu().numpy().tobytes()).digest()
