package debugpage

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"
)

// This file copies the page's state into a report. It holds each lock only briefly, and none when it returns.

func (p *Page) report() report {
	p.mu.Lock()
	file, refusal, dependencies := p.file, p.refusal, maps.Clone(p.dependencies)
	p.mu.Unlock()

	now := time.Now()
	out := report{
		GeneratedAt: now.UTC(), Refused: refusal,
		Server: serverReport{OtherLayers: p.serverLayers.report()}, Dependencies: []dependencyReport{},
	}
	add := func(name string, inFile bool) {
		if d := dependencies[name]; d != nil {
			delete(dependencies, name)
			out.Dependencies = append(out.Dependencies, d.report(name, inFile, now))
		}
	}
	if file != nil {
		out.Server.Observe = file.serverObserves
		out.Policy = &fileReport{
			Path: file.path, LimitsPath: file.limitsPath, SHA256: file.hash, LoadedAt: file.at.UTC(), Age: millis(now.Sub(file.at)),
		}
		for _, name := range file.dependencies {
			add(name, true)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(dependencies)) {
		add(name, false)
	}
	return out
}

func (d *dependency) report(name string, inFile bool, now time.Time) dependencyReport {
	present := d.minuteOf(now)
	out := dependencyReport{
		Name: printable(name), InFile: inFile, OtherLayers: d.layers.report(),
		RecentSince: d.registered.Add(time.Duration(max(present-windowMinutes+1, 0)) * time.Minute).UTC(),
	}

	d.mu.Lock()
	retrier, allowance := d.retrier, d.allowance
	out.Counts, out.CountsSince, out.LastOutage = d.counts, d.countsSince.UTC(), d.outage.last
	out.MethodsEvicted, out.ReplicasEvicted = d.methods.evicted, d.replicas.evicted
	if d.outage.open > 0 {
		out.DownSince = new(d.outage.since.UTC())
	}
	d.mu.Unlock()

	if allowance != nil {
		// JSON cannot hold a NaN, so one would spoil the whole page.
		if level := allowance(); !math.IsNaN(level) {
			out.AllowanceLevel = new(min(max(level, 0), 1))
		}
	}
	rules := inForce{retrier: retrier, rules: retrier.Budgets()}
	rules.describe(&out)
	out.Methods, out.Replicas = d.reportMethods(rules, present), d.reportReplicas(now)
	for _, m := range out.Methods {
		out.Recent.Calls += m.Recent.Calls
		out.Recent.Failures += m.Recent.Failures
	}
	out.Attention = out.concerns()
	return out
}

// reportMethods takes the lock once for each method, so that a call never waits for more than one copy.
func (d *dependency) reportMethods(rules inForce, now minute) []methodReport {
	d.mu.Lock()
	names := slices.Collect(maps.Keys(d.methods.rows))
	d.mu.Unlock()
	slices.Sort(names)

	all := make([]methodReport, 0, len(names))
	var m method
	for _, name := range names {
		if !d.copyMethod(&m, name) {
			continue
		}
		out := m.report(name, now)
		rules.describeMethod(&out, name, m.callPaths[:m.callPathCount])
		out.Attention = out.concerns()
		all = append(all, out)
	}
	return all
}

// copyMethod returns false if the method has just been evicted.
func (d *dependency) copyMethod(to *method, name string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.methods.rows[name]
	if r != nil {
		*to = r.value
	}
	return r != nil
}

func (m *method) report(name string, now minute) methodReport {
	out := methodReport{Name: printable(name), Counts: m.counts}
	var latency histogram
	m.recent.each(now, func(past *methodMinute) {
		latency.merge(&past.latency)
		out.Recent.Calls += past.calls
		out.Recent.Failures += past.failures
		out.Deduplication = out.Deduplication.with(past.store)
	})
	out.Deduplication = cmp.Or(out.Deduplication, m.store, dedupUnknown)
	if latency.attempts > 0 {
		out.Latency = &latencyReport{
			Attempts: latency.attempts, Timeouts: latency.timeouts,
			P50: millis(latency.percentile(50)), P99: millis(latency.percentile(99)), Max: millis(latency.longest),
		}
		if latency.timeouts > 0 {
			out.Latency.CutOff = new(millis(latency.cutOff))
		}
	}
	return out
}

// reportReplicas leaves out the stale ones. Nothing tells us when a replica leaves, so its silence must.
func (d *dependency) reportReplicas(now time.Time) []replicaReport {
	all := []replicaReport{}
	d.mu.Lock()
	for _, r := range d.replicas.rows {
		if now.Sub(r.lastSeen) >= staleAfter {
			continue
		}
		out := replicaReport{Peer: r.name, SetAside: r.value.setAside, LastSeenAt: r.lastSeen.UTC()}
		r.value.recent.each(d.minuteOf(now), func(past *replicaMinute) {
			out.Recent.Attempts += past.attempts
			out.Recent.Failures += past.failures
		})
		all = append(all, out)
	}
	d.mu.Unlock()

	for i := range all {
		all[i].Peer = printable(all[i].Peer)
	}
	slices.SortFunc(all, func(a, b replicaReport) int { return cmp.Compare(a.Peer, b.Peer) })
	return all
}
