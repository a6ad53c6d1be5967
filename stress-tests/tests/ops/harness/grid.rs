//! The arrays of the references: a `Vec` in row-major order, and a shape.

use cantus::DType;

use super::Num;

#[derive(Clone)]
pub struct Grid {
    pub shape: Vec<usize>,
    pub data: Vec<Num>,
    /// `None` is the dtype under test.
    pub dtype: Option<DType>,
}

/// Visits every index of `shape` in row-major order.
pub fn each(shape: &[usize], visit: &mut dyn FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            if index[axis] < shape[axis] {
                break;
            }
            index[axis] = 0;
        }
    }
}

pub fn replaced(list: &[usize], position: usize, item: usize) -> Vec<usize> {
    let mut list = list.to_vec();
    list[position] = item;
    list
}

impl Grid {
    pub fn new(shape: &[usize], mut element: impl FnMut(&[usize]) -> Num) -> Self {
        let mut data = Vec::new();
        each(shape, &mut |index| data.push(element(index)));
        Self::of_data(shape, data)
    }

    pub fn of_data(shape: &[usize], data: Vec<Num>) -> Self {
        assert_eq!(data.len(), shape.iter().product::<usize>());
        Self { shape: shape.to_vec(), data, dtype: None }
    }

    pub fn of(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    fn offset(&self, index: &[usize]) -> usize {
        let own = index[index.len() - self.rank()..].iter().zip(&self.shape);
        own.fold(0, |offset, (&i, &len)| offset * len + if len == 1 { 0 } else { i })
    }

    /// The element at an index of any shape that it broadcasts to.
    pub fn at(&self, index: &[usize]) -> Num {
        self.data[self.offset(index)]
    }

    pub fn set(&mut self, index: &[usize], number: Num) {
        let offset = self.offset(index);
        self.data[offset] = number;
    }

    pub fn add(&mut self, index: &[usize], number: Num) {
        self.set(index, self.at(index) + number);
    }

    pub fn map(&self, f: impl Fn(Num) -> Num) -> Self {
        Self::of_data(&self.shape, self.data.iter().map(|&x| f(x)).collect())
    }

    /// The shape that all of `grids` broadcast to.
    pub fn joint_shape(grids: &[&Self]) -> Vec<usize> {
        let rank = grids.iter().map(|grid| grid.rank()).max().unwrap();
        let len = |back| {
            grids.iter().filter_map(|grid| grid.shape.iter().rev().nth(back)).find(|&&len| len != 1)
        };
        (0..rank).rev().map(|back| *len(back).unwrap_or(&1)).collect()
    }

    pub fn zip(&self, other: &Self, f: impl Fn(Num, Num) -> Num) -> Self {
        Self::new(&Self::joint_shape(&[self, other]), |i| f(self.at(i), other.at(i)))
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self::of_data(shape, self.data.clone())
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        let shape: Vec<usize> = order.iter().map(|&axis| self.shape[axis]).collect();
        let mut source = shape.clone();
        Self::new(&shape, |index| {
            order.iter().zip(index).for_each(|(&axis, &i)| source[axis] = i);
            self.at(&source)
        })
    }

    /// Position `i` of the new axis is position `source(i)` of the old one.
    pub fn picked(&self, axis: usize, len: usize, source: impl Fn(usize) -> usize) -> Self {
        Self::new(&replaced(&self.shape, axis, len), |i| {
            self.at(&replaced(i, axis, source(i[axis])))
        })
    }

    pub fn without_axis(&self, axis: usize) -> Self {
        self.reshaped(&[&self.shape[..axis], &self.shape[axis + 1..]].concat())
    }

    /// For each index of the other axes, the elements over `axes`.
    fn lanes(&self, axes: &[usize]) -> Vec<Vec<Num>> {
        let kept: Vec<usize> = (0..self.rank()).filter(|axis| !axes.contains(axis)).collect();
        let [count, len] = [&kept[..], axes]
            .map(|axes| axes.iter().map(|&axis| self.shape[axis]).product::<usize>());
        let moved = self.permuted(&[&kept, axes].concat());
        (0..count).map(|lane| moved.data[lane * len..][..len].to_vec()).collect()
    }

    pub fn reduced(&self, axes: &[usize], keep: bool, f: &dyn Fn(&[Num]) -> Num) -> Self {
        let len =
            |axis| if axes.contains(&axis) { keep.then_some(1) } else { Some(self.shape[axis]) };
        let shape: Vec<usize> = (0..self.rank()).filter_map(len).collect();
        Self::of_data(&shape, self.lanes(axes).iter().map(|lane| f(lane)).collect())
    }

    /// Replaces each lane along `axis` by one of `len` elements.
    pub fn along(&self, axis: usize, len: usize, f: &dyn Fn(&[Num]) -> Vec<Num>) -> Self {
        let shape = [&self.shape[..axis], &self.shape[axis + 1..], &[len]].concat();
        let mut order: Vec<usize> = (0..self.rank() - 1).collect();
        order.insert(axis, self.rank() - 1);
        Self::of_data(&shape, self.lanes(&[axis]).iter().flat_map(|lane| f(lane)).collect())
            .permuted(&order)
    }
}
