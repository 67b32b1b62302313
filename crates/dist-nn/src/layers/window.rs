//! The geometry of a square window that slides over an image.

use std::ops::Range;

use dist_core::{Error, Real, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub(super) size: usize,
    pub(super) stride: usize,
    pub(super) padding: usize,
}

/// A [`Window`] on images of one size, as `[height, width]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sweep {
    window: Window,
    pub(super) input: [usize; 2],
    pub(super) output: [usize; 2],
}

impl Window {
    pub(super) fn over(self, layer: &str, input: [usize; 2]) -> Result<Sweep> {
        let Self { size, stride, padding } = self;
        if size == 0 || stride == 0 {
            return Err(Error::invalid(layer, "the window's size and stride must be at least 1"));
        }
        let padded = input.map(|extent| extent.saturating_add(padding.saturating_mul(2)));
        if padded.iter().any(|&extent| extent < size) {
            let reason = format!("a window of {size} does not fit {input:?} padded by {padding}");
            return Err(Error::invalid(layer, reason));
        }
        Ok(Sweep { window: self, input, output: padded.map(|extent| (extent - size) / stride + 1) })
    }
}

impl Sweep {
    pub(super) fn input_area(&self) -> usize {
        self.input[0] * self.input[1]
    }

    pub(super) fn output_area(&self) -> usize {
        self.output[0] * self.output[1]
    }

    /// The output positions along `axis` at which the window's `offset` lies inside the image.
    fn inside(&self, axis: usize, offset: usize) -> Range<usize> {
        let Window { stride, padding, .. } = self.window;
        let first = padding.saturating_sub(offset).div_ceil(stride);
        let end = (self.input[axis] + padding).saturating_sub(offset).div_ceil(stride);
        first..end.min(self.output[axis])
    }

    /// For one position within the window, each run of outputs that sees the image there, with
    /// the index of the pixel that its first output sees. The next ones are a stride apart.
    #[inline(always)]
    pub(super) fn runs(&self, tap: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
        let Window { size, stride, padding } = self.window;
        let (down, across) = (tap / size, tap % size);
        let Range { start, end } = self.inside(1, across);
        let rows = if start < end { self.inside(0, down) } else { 0..0 };
        rows.map(move |row| {
            let (y, x) = (row * stride + down - padding, start * stride + across - padding);
            (row * self.output[1] + start..row * self.output[1] + end, y * self.input[1] + x)
        })
    }

    /// The extents of an image with its padding.
    fn padded(&self) -> [usize; 2] {
        self.input.map(|extent| extent + 2 * self.window.padding)
    }

    pub(super) fn padded_area(&self) -> usize {
        self.padded()[0].saturating_mul(self.padded()[1])
    }

    /// Copies each channel of `image` into its plane of `padded`, and leaves the margins alone.
    pub(super) fn pad<T: Real>(&self, image: &[T], padded: &mut [T]) {
        let (padding, width) = (self.window.padding, self.padded()[1]);
        let planes = padded.chunks_exact_mut(self.padded_area());
        for (plane, channel) in planes.zip(image.chunks_exact(self.input_area())) {
            let rows = plane.chunks_exact_mut(width).skip(padding);
            for (row, pixels) in rows.zip(channel.chunks_exact(self.input[1])) {
                row[padding..][..pixels.len()].copy_from_slice(pixels);
            }
        }
    }

    /// Where each output's window starts in a padded image.
    pub(super) fn corners(&self) -> Vec<usize> {
        let (across, width) = (self.output[1], self.padded()[1]);
        let corner = |at: usize| (at / across * width + at % across) * self.window.stride;
        (0..self.output_area()).map(corner).collect()
    }

    /// How far each channel's each tap lies from that corner.
    pub(super) fn taps(&self, channels: usize) -> Vec<usize> {
        let (size, width) = (self.window.size, self.padded()[1]);
        let tap = |at: usize| {
            at / size / size * self.padded_area() + at / size % size * width + at % size
        };
        (0..channels * size * size).map(tap).collect()
    }

    /// Takes `[channels × taps, output area]`, and overwrites each pixel with the sum of its
    /// appearances there.
    pub(super) fn fold<T: Real>(&self, patches: &[T], image: &mut [T]) {
        let Window { size, stride, .. } = self.window;
        image.fill(T::zero());
        for (index, row) in patches.chunks_exact(self.output_area()).enumerate() {
            let plane = &mut image[index / (size * size) * self.input_area()..];
            for (outputs, pixel) in self.runs(index % (size * size)) {
                let (pixels, run) = (plane[pixel..].iter_mut(), &row[outputs]);
                if stride == 1 {
                    pixels.zip(run).for_each(|(pixel, seen)| *pixel += *seen);
                } else {
                    pixels.step_by(stride).zip(run).for_each(|(pixel, seen)| *pixel += *seen);
                }
            }
        }
    }
}
