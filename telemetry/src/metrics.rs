//! Series that are computed for each scrape, so that none outlives the object that it describes.

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

/// From 0.1 ms to 26 s.
pub fn build_latency_buckets() -> Vec<f64> {
    (0..10).map(|power| 1e-4 * 4f64.powi(power)).collect()
}

#[derive(Default)]
pub struct Scrape(Vec<MetricFamily>);

impl Scrape {
    /// Adds a counter if `name` ends in `_total`, and a gauge otherwise. A series without a value is omitted.
    pub fn add<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        label_names: [&str; N],
        series: impl IntoIterator<Item = ([String; N], Option<f64>)>,
    ) {
        let metric_type = if name.ends_with("_total") {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        };
        let metrics = Vec::from_iter(series.into_iter().filter_map(|(label_values, value)| {
            let mut metric = build_metric(metric_type, value?);
            metric.set_label(
                label_names
                    .into_iter()
                    .zip(label_values)
                    .map(build_label)
                    .collect(),
            );
            Some(metric)
        }));
        if metrics.is_empty() {
            return;
        }
        let family = self.0.push_mut(MetricFamily::default());
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(metric_type);
        family.set_metric(metrics);
    }

    /// Includes the counters and histograms of the process's default registry.
    pub fn render(mut self) -> String {
        self.0.extend(prometheus::gather());
        TextEncoder.encode_to_string(&self.0).unwrap_or_default()
    }
}

fn build_metric(metric_type: MetricType, value: f64) -> Metric {
    let mut metric = Metric::default();
    if metric_type == MetricType::COUNTER {
        let mut counter = Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    metric
}

fn build_label((name, value): (&str, String)) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value);
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scrape_renders_counters_and_gauges_and_omits_unknown_values() {
        let mut scrape = Scrape::default();
        scrape.add(
            "resets_total",
            "Resets.",
            ["gpu"],
            [(["0".into()], Some(2.0)), (["1".into()], None)],
        );
        scrape.add("celsius", "Temperature.", [], [([], Some(40.0))]);
        scrape.add("watts", "Power.", [], [([], None)]);
        let expected = "# HELP resets_total Resets.\n# TYPE resets_total counter\nresets_total{gpu=\"0\"} 2\n\
                        # HELP celsius Temperature.\n# TYPE celsius gauge\ncelsius 40\n";
        assert_eq!(scrape.render(), expected);
    }
}
