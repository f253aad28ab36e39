//! Parsers for human-readable durations, sizes, rates, flags and numbers. No error includes its
//! input, which may be a misplaced secret.

use std::{fmt, num::NonZeroU32, str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// A duration setting, such as `"15s"`, `"1h 30m"` or `"3d"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval(pub Duration);

/// A size setting, such as `"25MiB"`, `"100 kB"` or a number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub usize);

/// `"2/s"`, `"30/min"`, `"25/5m"`: a burst of at most `count`, refilled evenly over `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Duration,
}

const MIN_DURATION: Duration = Duration::from_millis(1);
const MAX_DURATION: Duration = Duration::from_hours(3653 * 24);

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMAT_ERROR: &str =
            r#"expected a duration in ms, s, m, h, d or w, such as "15s", "1h 30m" or "3d""#;
        let mut units = text.split(|c: char| !c.is_alphabetic());
        if units.clone().any(|unit| unit == "M") && !units.any(|unit| unit.starts_with('P')) {
            return Err(
                r#"`M` could be minutes or months: write minutes as "5m", months as "30d""#,
            );
        }
        // jiff would parse "1,500s" as 1.5 seconds.
        if text
            .split(',')
            .skip(1)
            .any(|after_comma| after_comma.starts_with(|c: char| c.is_ascii_digit()))
        {
            return Err("a comma in a number is ambiguous: write 1500 or 1.5");
        }
        let span: Span = text.trim().to_lowercase().parse().map_err(|_| FORMAT_ERROR)?;
        let signed_duration =
            span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| FORMAT_ERROR)?;
        match Duration::try_from(signed_duration) {
            Ok(duration) if (MIN_DURATION..=MAX_DURATION).contains(&duration) => Ok(Self(duration)),
            _ => Err("a duration must be between 1 ms and 10 years"),
        }
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];
        let mut remaining_ms = self.0.as_millis();
        if remaining_ms == 0 {
            return f.write_str("0s");
        }
        let mut separator = "";
        for (unit_ms, unit) in units {
            if remaining_ms >= unit_ms {
                write!(f, "{separator}{}{unit}", remaining_ms / unit_ms)?;
                (remaining_ms, separator) = (remaining_ms % unit_ms, " ");
            }
        }
        Ok(())
    }
}

impl FromStr for ByteSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = text.trim().parse::<bytesize::ByteSize>();
        let size = size.map_err(|_| r#"expected a size, such as "25MiB", "100 kB" or 4096"#)?;
        match usize::try_from(size.as_u64()).unwrap_or(usize::MAX) {
            0 => Err("a size must be at least one byte"),
            size_bytes => Ok(Self(size_bytes)),
        }
    }
}

impl fmt::Display for ByteSize {
    /// Formats the exact size; `bytesize` would round it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 20, "MiB"), (1_000_000, "MB"), (1 << 10, "KiB"), (1000, "kB")];
        let exact_unit =
            units.into_iter().find(|(unit_bytes, _)| self.0.is_multiple_of(*unit_bytes));
        let (unit_bytes, unit) = exact_unit.unwrap_or((1, "B"));
        write!(f, "{} {unit}", self.0 / unit_bytes)
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMAT_ERROR: &str = r#"expected a rate, such as "2/s", "30/min" or "25/5m""#;
        let (count, period) = text.split_once('/').ok_or(FORMAT_ERROR)?;
        let count = count.trim().parse().map_err(|_| FORMAT_ERROR)?;
        let count = NonZeroU32::new(count).ok_or("a rate must allow at least one event")?;
        let period = period.trim();
        let implicit_multiplier = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
        let Interval(period) =
            format!("{implicit_multiplier}{period}").parse().map_err(|_| FORMAT_ERROR)?;
        Ok(Self { count, period })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = Interval(self.period).to_string();
        let bare_unit =
            period.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        write!(f, "{}/{}", self.count, bare_unit.unwrap_or(&period))
    }
}

macro_rules! deserialize_from_text {
    ($($unit:ty),*) => {$(
        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_as_string(deserializer)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}

deserialize_from_text!(Interval, ByteSize, Rate, Flag);

/// A boolean that also deserializes from a string, because `{ env = }` always yields a string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flag(pub bool);

impl Flag {
    pub fn parse_bool(value: &Value) -> Option<bool> {
        Self::deserialize(value).ok().map(|flag| flag.0)
    }
}

impl FromStr for Flag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().to_ascii_lowercase().parse().map(Self).map_err(|_| "expected true or false")
    }
}

/// An integer in `MIN..=MAX` that also deserializes from a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BoundedU32<const MIN: u32, const MAX: u32>(pub u32);

impl<'de, const MIN: u32, const MAX: u32> Deserialize<'de> for BoundedU32<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = deserialize_as_string(deserializer)?.trim().parse().ok();
        number
            .filter(|number| (MIN..=MAX).contains(number))
            .map(Self)
            .ok_or_else(|| D::Error::custom(format!("expected a whole number from {MIN} to {MAX}")))
    }
}

fn deserialize_as_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn interval_parses_human_readable_formats() {
        let cases = [
            ("250ms", 250),
            (" 15S ", 15_000),
            ("1.5s", 1500),
            ("1h 30m", 5_400_000),
            ("1h30m", 5_400_000),
            ("5 Minutes", 300_000),
            ("PT5M", 300_000),
            ("3d", 259_200_000),
            ("1w", 604_800_000),
        ];
        for (text, millis) in cases {
            assert_eq!(text.parse(), Ok(Interval(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "15", "0s", "-5s", "5s ago", "1M", "1mo", "1,500s", "10us", "4000d"] {
            assert!(text.parse::<Interval>().is_err(), "{text}");
        }
        assert!(from_value::<Interval>(json!(15)).is_err());
    }

    #[test]
    fn byte_size_parses_string_or_integer() {
        assert_eq!("25MiB".parse(), Ok(ByteSize(25 << 20)));
        assert_eq!(" 100 kb".parse(), Ok(ByteSize(100_000)));
        assert_eq!(from_value::<ByteSize>(json!(4096)).unwrap(), ByteSize(4096));
        for text in ["", "0", "-1", "MiB", "1,5 MB", "3 cows"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn rate_parses_bare_unit_or_duration() {
        for (text, expected) in [("2/s", "2/s"), ("30 / Min", "30/m"), ("25/5m", "25/5m")] {
            assert_eq!(text.parse::<Rate>().unwrap().to_string(), expected);
        }
        for text in ["2", "0/s", "1.5/s", "2/", "2/0s", "/s"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(hookrelay_fuzz::build_proptest_config(256))]

        #[test]
        fn fuzz_display_round_trips(millis in 1..315_000_000_000u64, count in 1..u32::MAX) {
            let period = Duration::from_millis(millis);
            let rate = Rate { count: count.try_into().unwrap(), period };
            let size = ByteSize(count as usize);
            prop_assert_eq!(Interval(period).to_string().parse(), Ok(Interval(period)));
            prop_assert_eq!(rate.to_string().parse(), Ok(rate));
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }
}
