"""ImageNet classifiers with stock batch norm. `nn` is `torch.nn` or `megengine.module`.

They have the layers of torchvision's models of the same names, in place where those are.
"""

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


def _relu(nn: Any) -> Any:
    return nn.ReLU(inplace=True) if hasattr(nn, "ReLU6") else nn.ReLU()


def _relu6(nn: Any) -> Any:
    if hasattr(nn, "ReLU6"):
        return nn.ReLU6(inplace=True)
    from megengine.functional import relu6  # MegEngine has no such module

    class ReLU6(nn.Module):
        def forward(self, x: Any) -> Any:
            return relu6(x)

    return ReLU6()


def _conv_norm(
    nn: Any, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[Any]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _residual_block(nn: Any, body: list[Any], shortcut: Any) -> Any:
    class ResidualBlock(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.shortcut, self.relu = nn.Sequential(*body), shortcut, _relu(nn)

        def forward(self, x: Any) -> Any:
            out = self.body(x)
            if self.shortcut is not None:
                x = self.shortcut(x)
            out += x
            return self.relu(out)

    return ResidualBlock()


def _inverted_residual(nn: Any, body: list[Any]) -> Any:
    class InvertedResidual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = nn.Sequential(*body)

        def forward(self, x: Any) -> Any:
            return x + self.body(x)

    return InvertedResidual()


def _classifier(nn: Any, features: list[Any], head: list[Any]) -> Any:
    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.features, self.head = nn.Sequential(*features), nn.Sequential(*head)

        def forward(self, x: Any) -> Any:
            return self.head(self.features(x).mean(3).mean(2))

    return Classifier()


def _resnet(nn: Any, depths: tuple[int, ...], has_bottlenecks: bool, classes: int) -> Any:
    inputs = 64
    layers = [*_conv_norm(nn, 3, inputs, 7, 2), _relu(nn), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if has_bottlenecks else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if has_bottlenecks:
                body = [*_conv_norm(nn, inputs, width, 1), _relu(nn)]
                body += [*_conv_norm(nn, width, width, 3, stride), _relu(nn)]
                body += _conv_norm(nn, width, outputs, 1)
            else:
                body = [*_conv_norm(nn, inputs, width, 3, stride), _relu(nn)]
                body += _conv_norm(nn, width, outputs, 3)
            shortcut = None
            if stride != 1 or inputs != outputs:
                shortcut = nn.Sequential(*_conv_norm(nn, inputs, outputs, 1, stride))
            layers.append(_residual_block(nn, body, shortcut))
            inputs = outputs
    return _classifier(nn, layers, [nn.Linear(inputs, classes)])


def resnet18(nn: Any, classes: int = 1000) -> Any:
    return _resnet(nn, (2, 2, 2, 2), False, classes)


def resnet50(nn: Any, classes: int = 1000) -> Any:
    return _resnet(nn, (3, 4, 6, 3), True, classes)


def mobilenet_v2(nn: Any, classes: int = 1000) -> Any:
    inputs = 32
    layers = [*_conv_norm(nn, 3, inputs, 3, 2), _relu6(nn)]
    for expansion, outputs, depth, first_stride in MOBILENET_V2_STAGES:
        for block in range(depth):
            stride, width = 1 if block else first_stride, inputs * expansion
            body = [*_conv_norm(nn, inputs, width, 1), _relu6(nn)] if expansion > 1 else []
            body += [*_conv_norm(nn, width, width, 3, stride, groups=width), _relu6(nn)]
            body += _conv_norm(nn, width, outputs, 1)
            is_residual = stride == 1 and inputs == outputs
            layers.append(_inverted_residual(nn, body) if is_residual else nn.Sequential(*body))
            inputs = outputs
    layers += [*_conv_norm(nn, inputs, 1280, 1), _relu6(nn)]
    return _classifier(nn, layers, [nn.Dropout(0.2), nn.Linear(1280, classes)])
