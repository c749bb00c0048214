use std::cell::Cell;
use std::fmt;

use fearless_simd::Simd;

use crate::simd::Lanes;

/// Work written once for every [`Level`].
pub trait Kernel {
    /// What the work gives.
    type Output;

    /// Only code inlined into this gets the level's instructions, so mark it `#[inline(always)]`.
    fn run<S: Lanes>(self, simd: S) -> Self::Output;
}

/// A SIMD instruction set that this machine has.
#[derive(Debug, Clone, Copy)]
pub struct Level(Token);

#[derive(Debug, Clone, Copy)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Portable(fearless_simd::Sse2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
}

thread_local! {
    static FORCED: Cell<Option<Level>> = const { Cell::new(None) };
}

impl Level {
    /// Every level that this machine has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let best = fearless_simd::Level::new();
        #[cfg(target_arch = "x86_64")]
        let tokens = [
            best.as_avx512().map(Token::Avx512),
            best.as_avx2().map(Token::Avx2),
            best.as_sse2().map(Token::Portable),
        ];
        #[cfg(target_arch = "aarch64")]
        let tokens = [best.as_neon().map(Token::Neon)];
        tokens.into_iter().flatten().map(Self)
    }

    /// The level that this thread's calls use: the fastest, except inside [`Self::force`].
    pub fn current() -> Self {
        FORCED.get().or_else(|| Self::available().next()).expect("the last level is part of the architecture")
    }

    /// Runs `calls` with this as the calling thread's level. The pool's share of those calls uses it too.
    pub fn force<T>(self, calls: impl FnOnce() -> T) -> T {
        struct Restore(Option<Level>);
        impl Drop for Restore {
            fn drop(&mut self) {
                FORCED.set(self.0);
            }
        }
        let _restore = Restore(FORCED.replace(Some(self)));
        calls()
    }

    /// `avx512`, `avx2`, `portable` or `neon`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Token::Portable(_) => "portable",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
        }
    }

    /// Lets the compiler use this level's instructions for scalar code, which must be `#[inline(always)]`.
    pub fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        struct Scalar<F>(F);
        impl<T, F: FnOnce() -> T> Kernel for Scalar<F> {
            type Output = T;

            #[inline(always)]
            fn run<S: Lanes>(self, _: S) -> T {
                self.0()
            }
        }
        self.dispatch(Scalar(work))
    }

    /// Runs `kernel` with this level's instructions.
    pub fn dispatch<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => enter(simd, kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => enter(simd, kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Portable(simd) => enter(simd, kernel),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => enter(simd, kernel),
        }
    }
}

fn enter<S: Lanes, K: Kernel>(simd: S, kernel: K) -> K::Output {
    Simd::vectorize(
        simd,
        #[inline(always)]
        || kernel.run(simd),
    )
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::Level;

    #[test]
    fn forcing_lasts_for_the_closure_and_reaches_the_pool() {
        let fastest = Level::current().name();
        for level in Level::available() {
            level.force(|| crate::for_each(64, |_| assert_eq!(Level::current().name(), level.name())));
            assert_eq!(Level::current().name(), fastest);
        }
    }
}
