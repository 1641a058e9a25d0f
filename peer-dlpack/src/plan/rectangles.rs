//! Any copy as 2D copies, for a GPU whose kernels cannot or should not be used.

use std::time::Duration;

use cuda_safe::Rows;
use smallvec::SmallVec;

use super::{Axis, Segment};

/// One call of the driver, in bytes.
pub(crate) struct Rectangle {
    pub(crate) dst: u64,
    pub(crate) src: u64,
    pub(crate) rows: Rows,
}

impl Segment<'_> {
    /// Gives `emit` rectangles that together move each position once.
    pub(crate) fn for_each_rectangle<E>(
        &self,
        max_pitch: usize,
        mut emit: impl FnMut(Rectangle) -> Result<(), E>,
    ) -> Result<(), E> {
        let [head, body, tail] = self.split_at_runs();
        for part in [head, tail].iter().filter(|part| !part.is_empty()) {
            let (dst, src) = self.addresses(part.start);
            emit(Rectangle {
                dst,
                src,
                rows: Rows::new(1, part.len()),
            })?;
        }
        let (mut index, end) = (body.start / self.run, body.end / self.run);
        while index < end {
            let mut axes = self.largest_box(index, end - index);
            let (dst, src) = self.addresses(index * self.run);
            index += axes.iter().map(|axis| axis.len).product::<usize>();
            let mut rows = Rows::new(1, self.run);
            if let Some(longest) = self.longest_pitched(&axes, max_pitch) {
                let axis = axes.remove(longest);
                rows = Rows::new(axis.len, self.run)
                    .with_dst_pitch(axis.dst as usize)
                    .with_src_pitch(axis.src as usize);
            }
            let corners = Segment {
                dst,
                src,
                run: 1,
                axes: &axes,
                positions: 0..0,
            };
            for corner in 0..axes.iter().map(|axis| axis.len).product() {
                let (dst, src) = corners.addresses(corner);
                emit(Rectangle { dst, src, rows })?;
            }
        }
        Ok(())
    }

    /// Roughly how much longer all of its rectangles take than one kernel would.
    pub(crate) fn rectangle_time(&self, max_pitch: usize) -> Duration {
        let runs = self.positions.len().div_ceil(self.run) as u64;
        let longest = self.longest_pitched(self.axes, max_pitch);
        let calls = runs.div_ceil(longest.map_or(1, |axis| self.axes[axis].len as u64));
        // A copy engine takes about a nanosecond for a row, however narrow.
        Self::time_of_calls(calls) + Duration::from_nanos(runs)
    }

    /// Roughly what it costs to queue so many copies one by one.
    pub(crate) fn time_of_calls(calls: u64) -> Duration {
        const MICROS_PER_CALL: u64 = 4;
        /// More would soon fill the stream's queue, and block a call that is not to wait.
        const MOST_CALLS: u64 = 256;
        match calls > MOST_CALLS {
            true => Duration::from_secs(u32::MAX.into()),
            false => Duration::from_micros(calls * MICROS_PER_CALL),
        }
    }

    /// The axes of the largest block of up to `most` runs that starts at run `index`.
    fn largest_box(&self, mut index: usize, mut most: usize) -> SmallVec<[Axis; 4]> {
        let mut axes = SmallVec::new();
        for axis in self.axes {
            let len = most.min(axis.len - index % axis.len);
            axes.push(Axis { len, ..*axis });
            if len < axis.len {
                break;
            }
            (index, most) = (index / len, most / len);
        }
        axes
    }

    /// The longest of `axes` whose strides can both be a 2D copy's pitch.
    fn longest_pitched(&self, axes: &[Axis], max_pitch: usize) -> Option<usize> {
        (0..axes.len())
            .filter(|&index| self.is_pitched(&axes[index], max_pitch))
            .max_by_key(|&index| axes[index].len)
    }

    fn is_pitched(&self, axis: &Axis, max_pitch: usize) -> bool {
        [axis.dst, axis.src].into_iter().all(|stride| {
            usize::try_from(stride).is_ok_and(|pitch| (self.run..=max_pitch).contains(&pitch))
        })
    }

    /// Whether a copy engine moves this at the link's rate: flat, or as wide rows of one pitch.
    pub(crate) fn suits_copy_engine(&self, max_pitch: usize) -> bool {
        const WIDE_ROW: usize = 256;
        match self.axes {
            [] => true,
            [rows] => self.run >= WIDE_ROW && self.is_pitched(rows, max_pitch),
            _ => false,
        }
    }
}
