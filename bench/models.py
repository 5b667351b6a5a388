"""ImageNet classifiers with stock batch norm. `nn` is `torch.nn` or `megengine.module`."""

from typing import Any

# Expansion, output channels, blocks, first stride.
MOBILENET_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _conv_norm(
    nn: Any, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[Any]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _residual(nn: Any, body: list[Any], shortcut: Any, activation: Any) -> Any:
    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.shortcut, self.activation = nn.Sequential(*body), shortcut, activation

        def forward(self, x: Any) -> Any:
            return self.activation(self.body(x) + self.shortcut(x))

    return Residual()


def _classifier(nn: Any, features: list[Any], width: int, classes: int) -> Any:
    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.features, self.head = nn.Sequential(*features), nn.Linear(width, classes)

        def forward(self, x: Any) -> Any:
            return self.head(self.features(x).mean(3).mean(2))

    return Classifier()


def _resnet(nn: Any, depths: tuple[int, ...], has_bottlenecks: bool, classes: int) -> Any:
    inputs = 64
    layers = [*_conv_norm(nn, 3, inputs, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if has_bottlenecks else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if has_bottlenecks:
                body = [*_conv_norm(nn, inputs, width, 1), nn.ReLU()]
                body += [*_conv_norm(nn, width, width, 3, stride), nn.ReLU()]
                body += _conv_norm(nn, width, outputs, 1)
            else:
                body = [*_conv_norm(nn, inputs, width, 3, stride), nn.ReLU()]
                body += _conv_norm(nn, width, outputs, 3)
            shortcut = nn.Identity()
            if stride != 1 or inputs != outputs:
                shortcut = nn.Sequential(*_conv_norm(nn, inputs, outputs, 1, stride))
            layers.append(_residual(nn, body, shortcut, nn.ReLU()))
            inputs = outputs
    return _classifier(nn, layers, inputs, classes)


def resnet18(nn: Any, classes: int = 1000) -> Any:
    return _resnet(nn, (2, 2, 2, 2), False, classes)


def resnet50(nn: Any, classes: int = 1000) -> Any:
    return _resnet(nn, (3, 4, 6, 3), True, classes)


def mobilenet_v2(nn: Any, classes: int = 1000) -> Any:
    """With ReLU where the paper has ReLU6, for which MegEngine has no module."""
    inputs = 32
    layers = [*_conv_norm(nn, 3, inputs, 3, 2), nn.ReLU()]
    for expansion, outputs, depth, first_stride in MOBILENET_V2_STAGES:
        for block in range(depth):
            stride, width = 1 if block else first_stride, inputs * expansion
            body = [*_conv_norm(nn, inputs, width, 1), nn.ReLU()] if expansion > 1 else []
            body += [*_conv_norm(nn, width, width, 3, stride, groups=width), nn.ReLU()]
            body += _conv_norm(nn, width, outputs, 1)
            if stride == 1 and inputs == outputs:
                layers.append(_residual(nn, body, nn.Identity(), nn.Identity()))
            else:
                layers.append(nn.Sequential(*body))
            inputs = outputs
    layers += [*_conv_norm(nn, inputs, 1280, 1), nn.ReLU()]
    return _classifier(nn, layers, 1280, classes)
