//! Sizes and counts as people write them.

/// Reads `5GB` (powers of 1000), `64MiB` (powers of 1024), or a plain number of bytes.
pub fn parse(text: &str) -> Result<u64, &'static str> {
    const EXPECTED: &str = "expected a size such as 500MB, 5GB or 64MiB";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) =
        unit.strip_suffix('i').filter(|prefix| !prefix.is_empty()).map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or(EXPECTED)?;
    Ok((number.parse::<f64>().map_err(|_| EXPECTED)? * base.powi(power as i32)).round() as u64)
}

fn scaled(number: u64, units: [&str; 5]) -> String {
    // From 999.5 on, three digits would round up to the next unit.
    let power = (0..4).find(|&power| (number as f64) < 999.5 * 1000f64.powi(power)).unwrap_or(4);
    let value = number as f64 / 1000f64.powi(power);
    let decimals = if power == 0 || value >= 99.95 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}{}", units[power as usize])
}

pub fn bytes(count: u64) -> String {
    scaled(count, [" B", " kB", " MB", " GB", " TB"])
}

pub fn count(count: u64) -> String {
    scaled(count, ["", " k", " M", " B", " T"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_both_kinds_of_unit() {
        let sizes = ["5GB", "64MiB", " 1.5 gb", "100", "2k", "7B"].map(|text| parse(text).unwrap());
        assert_eq!(sizes, [5_000_000_000, 64 << 20, 1_500_000_000, 100, 2000, 7]);
        assert!(["", "GB", "-1MB", "5 parsecs", "1,5GB", "1ib"].iter().all(|text| parse(text).is_err()));
    }

    #[test]
    fn sizes_are_shown_with_three_digits() {
        assert_eq!([999, 1000, 999_600, 1_460_000_000].map(bytes), ["999 B", "1.00 kB", "1.00 MB", "1.46 GB"]);
    }
}
