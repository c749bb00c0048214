use warpcell::DType;

use super::round_to;

/// Which columns rotary position embedding turns.
#[derive(Debug, Clone, Copy)]
pub struct Rotation {
    /// How many columns.
    pub columns: usize,
    /// The first of them.
    pub offset: usize,
    /// Pairs neighbours rather than halves.
    pub interleaved: bool,
}

impl Rotation {
    /// A position's row of the table: cosines, then sines.
    pub fn cos_sin(&self, position: usize) -> Vec<f32> {
        let pairs = 0..self.columns / 2;
        let angles =
            pairs.map(|pair| position as f64 * 1e4f64.powf(-2.0 * pair as f64 / self.columns as f64));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32).collect()
    }

    /// Rotates one head. The result feeds a quantiser, so it is defined to the bit: f32 products, then `dtype`.
    pub fn apply(&self, head: &mut [f32], position: usize, dtype: DType) {
        let (table, pairs) = (self.cos_sin(position), self.columns / 2);
        let part = &mut head[self.offset..][..self.columns];
        for pair in 0..pairs {
            let (first, second) =
                if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (x, y, cos, sin) = (part[first], part[second], table[pair], table[pairs + pair]);
            (part[first], part[second]) = (x * cos - y * sin, y * cos + x * sin);
        }
        round_to(dtype, part);
    }
}
