package defaults

const Constant = `{"methodConfig": [{"retryPolicy": {}}]}`

var Variable = Constant

var Plain = `{}`

func Build(name string) string {
	return `{"methodConfig": [{"name": ` + name + `, "RetryPolicy": {}}]}`
}
