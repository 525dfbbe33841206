"""A Wan VAE with the class names, attributes and cache list of the original, in independent code.

`wan_hosts.load_stand_in` runs this file as a module that already has the globals IS_WAN_22 and IS_DIFFSYNTH.
"""

import torch
import torch.nn.functional as F
from torch import nn

IS_WAN_22, IS_DIFFSYNTH = globals().get("IS_WAN_22"), globals().get("IS_DIFFSYNTH")
PATCH_SIZE = 2 if IS_WAN_22 else 1
CACHED_FRAME_COUNT = 2


def take_cache_index(cursor):
    cursor[0] += 1
    return cursor[0] - 1


def run_cached_conv(conv, x, cache, cursor):
    index = take_cache_index(cursor)
    previous = cache[index] if isinstance(cache[index], torch.Tensor) else None
    cache[index] = (x if previous is None else torch.cat([previous, x], 2))[:, :, -CACHED_FRAME_COUNT:]
    return conv(x, previous)


def run_layers(layers, x, cache, cursor):
    for layer in layers:
        if isinstance(layer, CausalConv3d):
            x = run_cached_conv(layer, x, cache, cursor)
        else:
            x = layer(x, cache, cursor) if isinstance(layer, ResidualBlock | Resample) else layer(x)
    return x


def map_frames(function, x):
    return function(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


class CausalConv3d(nn.Conv3d):
    def __init__(self, in_channels, out_channels, kernel_size, stride=1):
        super().__init__(in_channels, out_channels, kernel_size, stride)
        depth, height, _ = self.kernel_size
        self._padding = (*[height // 2] * 4, depth - 1 if stride == 1 else 0, 0)

    def forward(self, x, previous=None):
        frames = x if previous is None else torch.cat([previous, x], 2)
        *space, before, after = self._padding
        return super().forward(F.pad(frames, (*space, before + x.shape[2] - frames.shape[2], after)))


class RMS_norm(nn.Module):
    def __init__(self, channels, spatial_rank=3):
        super().__init__()
        self.channel_first, self.scale, self.bias = True, channels**0.5, 0.0
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * spatial_rank))

    def forward(self, x):
        return self.bias + self.gamma * self.scale * F.normalize(x, dim=1 if self.channel_first else -1)


class Upsample(nn.Upsample):
    pass


class Resample(nn.Module):
    def __init__(self, in_channels, out_channels, direction, is_temporal):
        super().__init__()
        self.mode, is_up = f"{direction}sample{3 if is_temporal else 2}d", direction == "up"
        self.resample = nn.Sequential(
            Upsample(scale_factor=(2.0, 2.0), mode="nearest-exact") if is_up else nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(in_channels, out_channels, 3, 1 if is_up else 2, int(is_up)),
        )
        if is_temporal:
            self.time_conv = CausalConv3d(in_channels, in_channels * (1 + is_up), (3, 1, 1), 1 if is_up else (2, 1, 1))

    def forward(self, x, cache, cursor):
        if self.mode == "upsample3d" and cache[cursor[0]] is None:
            cache[take_cache_index(cursor)] = "Rep"
        elif self.mode == "upsample3d":
            x = torch.stack(run_cached_conv(self.time_conv, x, cache, cursor).chunk(2, 1), 3).flatten(2, 3)
        x = map_frames(self.resample, x)
        if self.mode != "downsample3d":
            return x
        index = take_cache_index(cursor)
        previous, cache[index] = cache[index], x[:, :, -1:]
        return x if previous is None else self.time_conv(torch.cat([previous[:, :, -1:], x], 2))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, dropout):
        super().__init__()
        norm, activation, conv = make_head(out_channels, out_channels)
        self.residual = nn.Sequential(
            *make_head(in_channels, out_channels), norm, activation, nn.Dropout(dropout), conv
        )
        self.shortcut = nn.Identity() if in_channels == out_channels else CausalConv3d(in_channels, out_channels, 1)

    def forward(self, x, cache, cursor):
        return self.shortcut(x) + run_layers(self.residual, x, cache, cursor)


class AttentionBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = RMS_norm(channels, 2)
        self.to_qkv, self.proj = nn.Conv2d(channels, 3 * channels, 1), nn.Conv2d(channels, channels, 1)

    def attend_images(self, images):
        tokens = self.to_qkv(self.norm(images)).flatten(2).mT
        return self.proj(F.scaled_dot_product_attention(*tokens.chunk(3, 2)).mT.reshape(images.shape))

    def forward(self, x):
        return x + map_frames(self.attend_images, x)


def make_head(in_channels, out_channels):
    return nn.Sequential(RMS_norm(in_channels), nn.SiLU(), CausalConv3d(in_channels, out_channels, 3))


def make_middle(channels, dropout):
    first, last = (ResidualBlock(channels, channels, dropout) for _ in range(2))
    return nn.Sequential(first, AttentionBlock(channels), last)


def make_levels(direction, widths, resnet_count, temporal_flags, dropout):
    """Level i goes from widths[i] to widths[i + 1] channels. All but the last end in a resampler."""
    blocks = []
    for index, (in_channels, channels) in enumerate(zip(widths, widths[1:], strict=False)):
        layers = [ResidualBlock(channels if i else in_channels, channels, dropout) for i in range(resnet_count)]
        factors = (1 + temporal_flags[index], 2) if index < len(widths) - 2 else (1, 1)
        if factors[1] == 2:
            layers.append(Resample(channels, channels, direction, temporal_flags[index]))
        if IS_WAN_22:
            group = Up_ResidualBlock if direction == "up" else Down_ResidualBlock
            layers = [group(nn.Sequential(*layers), in_channels, channels, *factors)]
        blocks += layers
    return nn.Sequential(*blocks)


if IS_WAN_22:

    class DupUp3D(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.in_channels, self.out_channels, self.factor_t, self.factor_s = sizes
            self.repeats = self.out_channels * self.factor_t * self.factor_s**2 // self.in_channels

        def forward(self, x, first_chunk):
            blocks = x.repeat_interleave(self.repeats, 1).unflatten(1, (self.out_channels, self.factor_t, -1))
            planes = blocks.permute(0, 1, 4, 2, 3, 5, 6).flatten(2, 3)
            y = F.pixel_shuffle(planes, self.factor_s).squeeze(3)
            return y[:, :, self.factor_t - 1 :] if first_chunk else y

    class AvgDown3D(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.in_channels, self.out_channels, self.factor_t, self.factor_s = sizes
            self.factor = self.factor_t * self.factor_s**2
            self.group_size = self.in_channels * self.factor // self.out_channels

        def forward(self, x):
            frames = F.pad(x, (0, 0, 0, 0, -x.shape[2] % self.factor_t, 0)).unflatten(2, (-1, self.factor_t))
            channels = F.pixel_unshuffle(frames, self.factor_s).transpose(2, 3).flatten(1, 2)
            return channels.unflatten(1, (self.out_channels, self.group_size)).mean(2)

    class Up_ResidualBlock(nn.Module):
        def __init__(self, layers, *sizes):
            super().__init__()
            self.upsamples, self.avg_shortcut = layers, DupUp3D(*sizes) if sizes[-1] == 2 else None

        def forward(self, x, cache, cursor, first_chunk):
            y = run_layers(self.upsamples, x, cache, cursor)
            return y if self.avg_shortcut is None else y + self.avg_shortcut(x, first_chunk)

    class Down_ResidualBlock(nn.Module):
        def __init__(self, layers, *sizes):
            super().__init__()
            self.downsamples, self.avg_shortcut = layers, AvgDown3D(*sizes)

        def forward(self, x, cache, cursor):
            return run_layers(self.downsamples, x, cache, cursor) + self.avg_shortcut(x)


class Encoder3d(nn.Module):
    def __init__(self, dim, z_dim, dim_mult, num_res_blocks, temporal_flags=(True, True, False), dropout=0.0):
        super().__init__()
        widths = [dim * factor for factor in (1, *dim_mult)]
        self.conv1 = CausalConv3d(3 * PATCH_SIZE**2, dim, 3)
        self.downsamples = make_levels("down", widths, num_res_blocks, temporal_flags, dropout)
        self.middle, self.head = make_middle(widths[-1], dropout), make_head(widths[-1], z_dim)

    def forward(self, x, feat_cache, feat_idx):
        x = run_cached_conv(self.conv1, x, feat_cache, feat_idx)
        for block in self.downsamples:
            x = block(x, feat_cache, feat_idx)
        y = run_layers([*self.middle, *self.head], x, feat_cache, feat_idx)
        return (y, feat_cache, feat_idx) if IS_DIFFSYNTH else y


class Decoder3d(nn.Module):
    def __init__(self, dim, z_dim, dim_mult, num_res_blocks, temporal_flags=(False, True, True), dropout=0.0):
        super().__init__()
        widths = [dim * factor for factor in (dim_mult[-1], *reversed(dim_mult))]
        self.conv1, self.middle = CausalConv3d(z_dim, widths[0], 3), make_middle(widths[0], dropout)
        self.upsamples = make_levels("up", widths, num_res_blocks, temporal_flags, dropout)
        self.head = make_head(widths[-1], 3 * PATCH_SIZE**2)

    def forward(self, x, feat_cache, feat_idx, first_chunk=False):
        x = run_layers([self.conv1, *self.middle], x, feat_cache, feat_idx)
        for block in self.upsamples:
            x = block(x, feat_cache, feat_idx, first_chunk) if IS_WAN_22 else block(x, feat_cache, feat_idx)
        y = run_layers(self.head, x, feat_cache, feat_idx)
        return (y, feat_cache, feat_idx) if IS_DIFFSYNTH else y


def concatenate_outputs(outputs):
    return torch.cat([output[0] if IS_DIFFSYNTH else output for output in outputs], 2)


class WanVAE_(nn.Module):
    def __init__(self, dim, z_dim, dim_mult, num_res_blocks, temperal_downsample, dropout=0.0, dec_dim=None):
        super().__init__()
        self.z_dim = z_dim
        self.encoder = Encoder3d(dim, 2 * z_dim, dim_mult, num_res_blocks, temperal_downsample, dropout)
        self.conv1, self.conv2 = CausalConv3d(2 * z_dim, 2 * z_dim, 1), CausalConv3d(z_dim, z_dim, 1)
        self.decoder = Decoder3d(dec_dim or dim, z_dim, dim_mult, num_res_blocks, temperal_downsample[::-1], dropout)

    def clear_cache(self):
        self._feat_map, self._enc_feat_map = [None] * 64, [None] * 64

    def broadcast_scale(self, scale, latents):
        scale = [value.to(latents) for value in scale] if IS_DIFFSYNTH else scale
        return [value.view(self.z_dim, 1, 1, 1) if isinstance(value, torch.Tensor) else value for value in scale]

    def encode(self, x, scale):
        self.clear_cache()  # before encoding
        x = map_frames(lambda images: F.pixel_unshuffle(images.mT, PATCH_SIZE).mT, x)
        chunks = [x[:, :, max(0, end - 4) : end] for end in range(1, x.shape[2] + 1, 4)]
        moments = self.conv1(concatenate_outputs([self.encoder(chunk, self._enc_feat_map, [0]) for chunk in chunks]))
        self.clear_cache()  # after encoding
        mean, inverse_std = self.broadcast_scale(scale, moments)
        return (moments.chunk(2, 1)[0] - mean) * inverse_std

    def decode(self, z, scale):
        self.clear_cache()  # before decoding
        mean, inverse_std = self.broadcast_scale(scale, z)
        first, *later = self.conv2(z / inverse_std + mean).split(1, 2)
        outputs = [self.decoder(first, self._feat_map, [0], **({"first_chunk": True} if IS_WAN_22 else {}))]
        video = concatenate_outputs(outputs + [self.decoder(chunk, self._feat_map, [0]) for chunk in later])
        self.clear_cache()  # after decoding
        return map_frames(lambda images: F.pixel_shuffle(images.mT, PATCH_SIZE).mT, video)


if IS_DIFFSYNTH:

    class VideoVAE_(WanVAE_):
        pass
