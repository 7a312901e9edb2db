"""The baseline of "Matrix Capsules with EM Routing"."""

from torch import nn

from capsule_models.errors import ModelsError


class CNN(nn.Sequential):
    """Images `[N, C, S, S]` -> logits `[N, classes]`; 4.2M parameters on smallNORB."""

    def __init__(
        self,
        in_channels: int = 2,
        size: int = 32,
        classes: int = 5,
        *,
        channels: int = 32,
        hidden: int = 1024,
        dropout: float = 0.5,
    ) -> None:
        if size < 4 or not 0 <= dropout < 1:
            raise ModelsError(
                f"cnn needs a crop of 4 or more and a dropout below 1, got {size=}, {dropout=}"
            )
        super().__init__(
            nn.Conv2d(in_channels, channels, 5, padding=2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 5, padding=2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * channels * (size // 4) ** 2, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, classes),
        )
