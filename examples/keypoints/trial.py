"""Keypoint R-CNN: a batch is a list of images and a list of dicts, and the loss is a dict."""

import torch
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, keypointrcnn_resnet50_fpn
from torchvision.models.resnet import Bottleneck
from triangles import Triangles

import harness

TOLERANCE = 3  # pixels


def make_model():
    """With no pretrained weights, and with narrow heads and few proposals to suit a CPU."""
    model = keypointrcnn_resnet50_fpn(
        weights_backbone=None,
        min_size=64,
        max_size=64,
        rpn_post_nms_top_n_train=16,
        rpn_post_nms_top_n_test=16,
        box_batch_size_per_image=16,
        box_score_thresh=0.5,
    )
    heads = model.roi_heads
    heads.box_head = faster_rcnn.TwoMLPHead(256 * 7 * 7, 64)
    heads.box_predictor = faster_rcnn.FastRCNNPredictor(64, num_classes=2)
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(256, [32, 32])
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(32, num_keypoints=3)
    # Undamped, sixteen random residual blocks would turn an image into noise.
    for block in model.backbone.body.modules():
        if isinstance(block, Bottleneck):
            torch.nn.init.constant_(block.bn3.weight, 0.1)
    return model


def as_lists(samples):
    images, targets = zip(*samples, strict=True)
    return list(images), list(targets)


def keypoints_found(detected, target):
    """For each true keypoint, whether a detection has that corner nearby."""
    offsets = detected["keypoints"][:, None, :, :2] - target["keypoints"][:, :, :2]
    return (offsets.norm(dim=-1) <= TOLERANCE).any(0).flatten().tolist()


class Keypoints(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(make_model())
        self.model.backbone.body.eval()  # Freezes BatchNorm's statistics; validation keeps it so.
        self.optimizer = context.build_optimizer("main", self.model)
        # Images differ in their number of keypoints, so this is no mean over images.
        self.recall = context.wrap_reducer(lambda hits: sum(hits) / len(hits), "keypoint_recall")

    def build_training_data_loader(self):
        return self.loader("training_images", shuffle=True)

    def build_validation_data_loader(self):
        return self.loader("validation_images", shuffle=False)

    def loader(self, split, shuffle):
        images = Triangles(self.context.get_data_config()[split], seed=split)
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(images, batch_size, shuffle, collate_fn=as_lists)

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, targets = batch
        losses = self.model(images, targets)
        loss = sum(losses.values())
        # Its terms are means over boxes. As is usual in detection, each image counts the same.
        self.context.backward(loss, weight=len(images))
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss, **losses}

    def evaluate_batch(self, batch, batch_idx):
        images, targets = batch
        miscounts = []
        for detected, target in zip(self.model(images), targets, strict=True):
            miscounts.append(len(detected["boxes"]) - len(target["boxes"]))
            for is_found in keypoints_found(detected, target):
                self.recall.update(is_found)
        return {"counted_right": torch.tensor(miscounts) == 0}
