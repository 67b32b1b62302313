use dist_core::Number;
use dist_core::ndarray::{ArrayRef, Dimension};

use super::Group;
use crate::collective::signature::Kind;
use crate::{Error, ReduceOp, Result};

/// How much of an array goes into one collective, and so the most that is ever copied.
const BLOCK_BYTES: usize = 4 << 20;

/// Calls on ndarray arrays and views of any strides. Elements pair up by index, so the strides may
/// differ between ranks. The collectives check that the shapes do not.
impl Group {
    /// Collective: replaces an ndarray array with the reduction of every rank's, as
    /// [`Group::all_reduce`] does for a slice. The ranks' shapes must be equal, and their strides
    /// may differ.
    pub fn all_reduce_array<T: Number, D: Dimension>(
        &self,
        array: &mut ArrayRef<T, D>,
        op: ReduceOp,
    ) -> Result<()> {
        self.by_blocks(array, &|block| self.all_reduce(block, op))
    }

    /// Collective: replaces the ndarray array of the rank `root` with the reduction of every
    /// rank's, as [`Group::reduce`] does for a slice. The ranks' shapes must be equal, and their
    /// strides may differ.
    pub fn reduce_array<T: Number, D: Dimension>(
        &self,
        array: &mut ArrayRef<T, D>,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.by_blocks(array, &|block| self.reduce(block, op, root))
    }

    /// Collective: replaces an ndarray array with that of the rank `root`, as [`Group::broadcast`]
    /// does for a slice. The ranks' shapes must be equal, and their strides may differ.
    pub fn broadcast_array<T: Number, D: Dimension>(
        &self,
        array: &mut ArrayRef<T, D>,
        root: usize,
    ) -> Result<()> {
        self.by_blocks(array, &|block| self.broadcast(block, root))
    }

    /// Sends the elements of an ndarray array in row-major order, as [`Group::send`] does for a
    /// slice. They are copied first unless they already lie in that order.
    pub fn send_array<T: Number, D: Dimension>(
        &self,
        array: &ArrayRef<T, D>,
        to: usize,
        tag: u32,
    ) -> Result<()> {
        match array.as_slice() {
            Some(data) => self.send(data, to, tag),
            None => self.send(&array.iter().copied().collect::<Vec<_>>(), to, tag),
        }
    }

    /// Receives the elements of an ndarray array in row-major order, as [`Group::recv`] does for a
    /// slice. They go through a copy unless the array lies in that order.
    pub fn recv_array<T: Number, D: Dimension>(
        &self,
        array: &mut ArrayRef<T, D>,
        from: usize,
        tag: u32,
    ) -> Result<()> {
        if let Some(data) = array.as_slice_mut() {
            return self.recv(data, from, tag);
        }
        let mut data = vec![T::default(); array.len()];
        self.recv(&mut data, from, tag)?;
        array.iter_mut().zip(data).for_each(|(element, value)| *element = value);
        Ok(())
    }

    fn by_blocks<T: Number, D: Dimension>(
        &self,
        array: &mut ArrayRef<T, D>,
        call: &dyn Fn(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        self.match_shape(array.shape())?;
        let block_len = BLOCK_BYTES / size_of::<T>();
        if array.is_empty() {
            return call(&mut []);
        }
        if let Some(data) = array.as_slice_mut() {
            return data.chunks_mut(block_len).try_for_each(call);
        }
        let mut block = Vec::with_capacity(block_len.min(array.len()));
        // Cells let one iterator read a block while another trails behind to write it.
        let cells = array.cell_view();
        let (mut reader, mut writer) = (cells.iter(), cells.iter());
        while reader.len() > 0 {
            block.extend(reader.by_ref().take(block_len).map(|cell| cell.get()));
            call(&mut block)?;
            block.drain(..).zip(writer.by_ref()).for_each(|(value, cell)| cell.set(value));
        }
        Ok(())
    }

    fn match_shape(&self, shape: &[usize]) -> Result<()> {
        let shape: Vec<_> = shape.iter().map(|&extent| extent as u64).collect();
        let shapes = self.gather_vecs(Kind::Array, &shape)?;
        let Some(other) = shapes.iter().position(|shape| *shape != shapes[0]) else {
            return Ok(());
        };
        let side = |rank: usize| {
            let call = format!("a collective on an array of shape {:?}", shapes[rank]);
            (self.topology().job_rank(rank), call)
        };
        Err(self.failed(Error::mismatch(side(0), side(other))))
    }
}
