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

    /// Writes `[channels × taps, output area]`: what each output sees at each tap.
    pub(super) fn unfold<T: Real>(&self, image: &[T], patches: &mut [T]) {
        let Window { size, stride, padding } = self.window;
        for (index, row) in patches.chunks_exact_mut(self.output_area()).enumerate() {
            let plane = &image[index / (size * size) * self.input_area()..];
            if padding > 0 {
                row.fill(T::zero());
            }
            for (outputs, pixel) in self.runs(index % (size * size)) {
                let run = &mut row[outputs];
                if stride == 1 {
                    run.copy_from_slice(&plane[pixel..][..run.len()]);
                } else {
                    let pixels = plane[pixel..].iter().step_by(stride);
                    run.iter_mut().zip(pixels).for_each(|(seen, pixel)| *seen = *pixel);
                }
            }
        }
    }

    /// The adjoint of [`Sweep::unfold`]: overwrites each pixel with the sum of its appearances.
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
